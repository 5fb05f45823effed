"""Language models: the `model`, its `sources` and `text`, and `generation` with it."""
