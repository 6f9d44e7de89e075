"""`runner generate`: text from a language model, by the machinery of `decode`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from engine.core.errors import EngineError
from engine.core.sizes import BATCH, Symbol
from engine.core.tensor import INT32, Array
from engine.decoding.incremental import Incremental
from engine.decoding.model import TeacherForced
from engine.decoding.plan import Plan
from engine.decoding.search import Strategy, Task, beam_search, sample
from engine.decoding.stepping import Steps
from engine.ops.leaves import placeholder
from runner.errors import RunnerError
from runner.inference.language_models import LanguageModel
from runner.inference.windows import Rereading, Windowed
from runner.model.session import Session

_BROKEN = "\ufffd"  # ends the text of tokens that hold only the first bytes of a character
_ROW = "#row"  # a feed that only says that the batch holds one text


@dataclass
class Query:
    """The options of `generate`."""

    prompt: str = ""
    length: int | None = None
    temperature: float = 1.0
    seed: int = 0
    top_k: int | None = None
    top_p: float | None = None
    beam: int = 1
    stop: Sequence[str] = ()
    strategy: Strategy = field(init=False)

    def __post_init__(self) -> None:
        is_search = self.beam > 1 and self.temperature == 1  # beams take the scores as they are
        temperature = 0 if is_search else self.temperature
        if not 0 <= temperature < np.inf:
            raise RunnerError(f"--temperature must be a finite number, 0 or more, but found {temperature}")
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise RunnerError("--stop needs some text")
        try:
            self.strategy = Strategy(self.beam, 1.0, temperature, self.top_k, self.top_p)
        except EngineError as error:
            raise RunnerError(error.message) from None


def _up_to_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first stop. What may turn out to begin one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            yield held[: min(found)]
            return
        safe = next(at for at in range(len(held) + 1) if at == len(held) or any(x.startswith(held[at:]) for x in stops))
        yield held[:safe]
        held = held[safe:]
    yield held


class Generator:
    """A session's language model, with the programs that it has compiled."""

    def __init__(self, session: Session) -> None:
        if (model := LanguageModel.of(session)) is None:
            raise RunnerError(
                f"{session.spec.name} is not a language model: that needs `format: text`, one input that reads `text`, "
                "and an entry of `outputs` that scores the input that reads `next`; or an output that is the head of "
                "a `pretrained` decoder"
            )
        self._session, self._model = session, model
        try:
            form = Plan.of(TeacherForced(model.scores, model.tokens)).form
        except EngineError:  # what `decode` refuses, such as scores that ignore the text, can still be sampled
            form = None
        self._steps = form if isinstance(form, Steps) else None
        fixed = list(self._steps.memory.fixed) if self._steps else []
        self._fixed = session.backend.compile(fixed, inputs=[placeholder(_ROW, [BATCH])]) if fixed else None
        self._decoders: dict[bool, Windowed] = {}

    def _decoder(self, has_beams: bool) -> Windowed:
        session = self._session
        if has_beams not in self._decoders:
            inner = (
                Incremental(self._steps, session.backend, has_beams) if self._steps else Rereading(session, self._model)
            )
            self._decoders[has_beams] = Windowed(inner, self._model, bool(session.model.evaluation.trace.carried))
        values = self._fixed.start({**session.position.feeds, _ROW: np.zeros(1)}) if self._fixed else []
        self._decoders[has_beams].load(values, {Symbol("batch"): 1})
        return self._decoders[has_beams]

    def _spelled(self, context: list[int], chosen: Iterable[int]) -> Iterator[str]:
        """Each token's text as it comes. Only the last few are spelled again, so the cost does not grow."""
        ids, known = list(context), len(context)
        before = self._model.text_of(ids)
        for token in chosen:
            if token in self._model.until:
                break
            ids.append(token)
            if len(text := self._model.text_of(ids)) > len(before) and not text.endswith(_BROKEN):
                yield text[len(before) :]
                ids = ids[known:]
                known, before = len(ids), self._model.text_of(ids)
        yield self._model.text_of(ids)[len(before) :]

    def _chosen(self, prompt: list[int], query: Query) -> Iterator[int]:
        strategy, until = query.strategy, self._model.until
        length = self._model.default_length if query.length is None else query.length
        if length <= 0:
            return
        task = Task(np.zeros(1, int), np.array([prompt], INT32), np.array([len(prompt)]), np.array([length]))
        decoder, random = self._decoder(strategy.beam > 1), np.random.default_rng(query.seed)

        def has_stop(ids: Array) -> bool:
            """An earlier stop would have ended the beam, and a token has at least a byte."""
            text = self._model.text_of(ids[-max(len(stop.encode()) for stop in query.stop) - 1 :].tolist())
            return any(stop in text for stop in query.stop)

        def ends(new: Array) -> Array:
            found: Array = np.isin(new[:, -1], until)
            return found | [has_stop(ids) for ids in new] if query.stop else found

        if strategy.beam > 1:
            yield from beam_search(decoder, task, strategy, ends, len(until) + len(query.stop))[0].tolist()
        else:
            yield from (
                int(tokens[0]) for _, tokens in sample(decoder, task, strategy, until, lambda *_: random.random(1))
            )

    def stream(self, query: Query) -> Iterator[str]:
        """The text that follows the prompt, in pieces as they are chosen. Beams give theirs at the end."""
        prompt = self._model.prompt_ids(query.prompt)
        pieces, has_begun = (
            self._spelled(self._model.context(prompt), self._chosen(prompt, query)),
            bool(query.prompt),
        )
        if query.prompt and self._model.separator:
            yield self._model.separator
        for piece in _up_to_stop(pieces, query.stop):
            if piece := piece if has_begun else piece.lstrip(" "):
                has_begun = True
                yield piece

    def __call__(self, query: Query) -> str:
        """The prompt, and the text that follows it."""
        return query.prompt + "".join(self.stream(query))
