"""The `jaxq` command. `main` runs the subcommands, each a module beside it."""
