"""`vllm serve`, for builds of vLLM that are packaged under another name, where the `vllm` script
does not start.

A sidecar runs such a build's API server as a module, but that module has no `--headless` mode.
"""

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.serve.utils.api_utils import cli_env_setup
from vllm.utils.argparse_utils import FlexibleArgumentParser

if __name__ == "__main__":
    cli_env_setup()
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args()
    serve.validate(arguments)
    serve.cmd(arguments)
