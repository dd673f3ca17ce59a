"""Small helpers for messages."""


def counted(number: int, noun: str) -> str:
    """As in `1 case` and `2 launches`."""
    return f"{number} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")
