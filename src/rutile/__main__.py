"""`python -m rutile` is the `rutile` command."""

from rutile.cli.main import main

main()
