"""A folder for each family of networks, each with `config`, `model` and `renames`."""
