"""On a card this loads the library ATB."""


def _register_atb_extensions() -> None:
    """The stand-in has registered ATB's operators already."""
