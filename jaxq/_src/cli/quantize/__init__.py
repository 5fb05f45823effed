"""`jaxq quantize`: `plan` chooses the formats, and `destination` guards the files."""
