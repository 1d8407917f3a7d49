"""The languages of the client's prompts, and whether the base model speaks them. Pure."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from mixtune_trainers.self_replay.prompts import foreign_openings
from mixtune_trainers.self_replay.state import ENGLISH

_LEAST_SHARE, _LEAST_SHARE_OF_OTHERS = 0.1, 0.3
_LEAST_CONFIDENCE = 0.3
_MOST_SENTENCES, _SENTENCES_OF_ONE = 4096, 8
_SPOKEN = 0.5
_NO_LANGUAGE = ("zxx", "und")
_SENTENCE_END = re.compile(r"\n|(?<=[.!?:])\s|(?<=[。？！：])")


class Languages:
    """Named by their ISO 639 codes."""

    def of_sources(self, sources: Collection[Sequence[str]]) -> list[str]:
        """One without openings needs a larger share, since some Spanish is taken for Aragonese, and so on."""
        found: set[str] = set()
        for prompts in sources:
            sentences = _sentences(prompts, _MOST_SENTENCES // len(sources))
            for one, count in Counter(map(self._of, sentences)).items():
                share = _LEAST_SHARE if one == ENGLISH or one in foreign_openings() else _LEAST_SHARE_OF_OTHERS
                if count >= max(share * len(sentences), 2):
                    found.add(one)
        return sorted(found - set(_NO_LANGUAGE)) or [ENGLISH]

    def is_spoken(self, language: str, exchanges: Sequence[tuple[str, str]]) -> bool:
        """A model that does not speak it answers in English or repeats the prompt.

        Nor can it tell the client's prompts from others in that language, so holding those would stop the lesson.
        """
        answered = sum(
            self._of(answer) == language and answer[:-1] not in prompt and prompt[:-1] not in answer
            for prompt, answer in exchanges
        )
        return answered >= _SPOKEN * len(exchanges)

    def _of(self, text: str) -> str:
        return str(self._identifier.classify(text[:200])[0])

    @cached_property
    def _identifier(self) -> LanguageIdentifier:
        return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True, min_confidence=_LEAST_CONFIDENCE)


def _sentences(prompts: Sequence[str], most: int) -> list[str]:
    """Each once, so that an instruction which all rows share does not hide the language of the rest."""
    seen: dict[str, None] = {}
    for prompt in prompts:
        parts = map(str.strip, _SENTENCE_END.split(prompt))
        new = [one for one in parts if one not in seen and any(map(str.isalpha, one))]
        seen.update(dict.fromkeys(new[-_SENTENCES_OF_ONE:]))
    return list(seen)[:most]
