"""`npuflow completion`"""

from typing import Literal

from npuflow.cli.main import make_app


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print the script that completes commands and flags in your shell.

    For bash, save it with
    `npuflow completion bash > ~/.local/share/bash-completion/completions/npuflow`.

    Parameters
    ----------
    shell
        The shell that will read the script.
    """
    print(make_app().generate_completion(prog_name="npuflow", shell=shell))
