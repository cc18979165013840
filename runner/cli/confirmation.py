"""The question before a command removes anything."""

from runner.errors import RequestError


def is_confirmed(question: str) -> bool:
    try:
        answer = input(f"{question} [y/N] ")
    except EOFError:
        print()
        raise RequestError(
            "Nobody answered, so nothing was removed. To skip the question, add --yes."
        ) from None
    if answer.strip().lower() not in ("y", "yes"):
        print("Nothing was removed.")
        return False
    return True
