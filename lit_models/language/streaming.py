"""Turns generated ids into text as they come."""

from collections.abc import Callable, Sequence

from ...core.tokenizer import Tokenizer


class TextStream:
    """Hands on whole characters only, where one may take several tokens.

    Args:
        tokenizer: The model's.
        prompt: The ids that come before the generated ones.
        on_text: Is called for each token, with a piece of text that may be empty.
        shows_prompt: Begin the text with the prompt.
        strips: Drop the blanks before the first word.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        on_text: Callable[[str], None] | None,
        shows_prompt: bool = False,
        strips: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._prompt = list(prompt)
        self._on_text = on_text or (lambda piece: None)
        self._strips = strips
        self._decode = tokenizer.decoder_after(prompt)
        prompt_text = tokenizer.decode(prompt)
        self._hidden = 0 if shows_prompt else len(prompt_text)
        # Held back until the first token, so that a refused option prints nothing.
        self._waiting = prompt_text[self._hidden :]
        self._shown = ""

    def add(self, token: int) -> None:
        piece = self._waiting + self._decode(token)
        self._waiting = ""
        if self._strips and not self._shown:
            piece = piece.lstrip()
        self._shown += piece
        self._on_text(piece)

    def finish(self, ids: list[int]) -> str:
        """Returns the whole text, given all generated ids, and hands on what is left of it."""
        text = self._tokenizer.decode(self._prompt + ids)[self._hidden :]
        text = text.lstrip() if self._strips else text
        if text.startswith(self._shown) and text != self._shown:
            self._on_text(text[len(self._shown) :])
        return text
