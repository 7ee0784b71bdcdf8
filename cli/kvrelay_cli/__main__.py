"""`python -m kvrelay_cli`, which is `kvrelay` run by a known interpreter."""

from kvrelay_cli.main import main

main()
