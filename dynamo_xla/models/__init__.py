"""The MODEL argument that the command line's subcommands share."""
