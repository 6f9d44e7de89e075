"""`decode` on random causal models, against running the model on each example's whole prefix."""

import random

import numpy as np
import pytest

import engine as E
from engine.decoding.plan import Plan
from engine.nn.indexed_attention import attend_to_rows
from tests.decoding.models import CLASSES, NOT_CAUSAL, RECOMPUTED, STEPPED, Model

SOURCES, PROMPTS = [[1, 2, 3], [4], [2, 2, 0, 1]], [[1], [2, 3, 4, 0, 1], [0, 3]]


def device_for(seed):
    return "cpu" if seed % 3 == 0 else "reference"


def random_rows(chooser, count):
    return [chooser.choices(range(CLASSES), k=chooser.randint(1, 5)) for _ in range(count)]


@pytest.fixture
def plans(monkeypatch):
    """The plan of each call of `decode`."""
    found, of = [], Plan.of
    monkeypatch.setattr(Plan, "of", lambda model: found.append(of(model)) or found[-1])
    return found


@pytest.mark.parametrize("kind", [*STEPPED, *RECOMPUTED])
def test_each_kind_of_layer(kind, plans):
    model = Model([(STEPPED | RECOMPUTED)[kind]] * 2)
    wanted = [model.greedy(source, prompt, 6) for source, prompt in zip(SOURCES, PROMPTS, strict=True)]
    assert model.decode(SOURCES, PROMPTS, steps=6) == wanted
    assert (plans[0].recomputed is None) == (kind in STEPPED)


@pytest.mark.parametrize("seed", range(18))
def test_it_gives_the_tokens_of_recomputing_the_prefix_alone_and_in_a_batch(seed):
    chooser, model = random.Random(seed), Model.random(seed, STEPPED | RECOMPUTED)
    sources, prompts, until = random_rows(chooser, 4), random_rows(chooser, 4), chooser.randrange(CLASSES)
    wanted = [model.greedy(source, prompt, 8, until) for source, prompt in zip(sources, prompts, strict=True)]
    decode = model.decoder(device_for(seed), steps=8, until=until)
    assert decode(sources, prompts) == wanted
    assert decode(sources[:0:-1], prompts[:0:-1]) == wanted[:0:-1]
    assert decode(sources[:1], prompts[:1]) == wanted[:1]


@pytest.mark.parametrize("seed", range(30, 42))
def test_a_beam_as_wide_as_the_search_space_equals_brute_force(seed):
    chooser, model = random.Random(seed), Model.random(seed, STEPPED | RECOMPUTED)
    sources, prompts = random_rows(chooser, 2), random_rows(chooser, 2)
    options = {"steps": 3, "until": chooser.randrange(CLASSES), "length_penalty": chooser.choice([-0.5, 0, 0.6, 1, 2])}
    wanted = [model.brute_force(source, prompt, **options) for source, prompt in zip(sources, prompts, strict=True)]
    assert model.decode(sources, prompts, device_for(seed), beam=CLASSES**3, **options) == wanted


@pytest.mark.parametrize("seed", range(50, 54))
def test_a_narrow_beam_equals_a_plain_search_of_each_example(seed):
    chooser, model = random.Random(seed), Model.random(seed)
    sources, prompts = random_rows(chooser, 3), random_rows(chooser, 3)
    wanted = [model.beam_search(source, prompt, 6, 2, 3) for source, prompt in zip(sources, prompts, strict=True)]
    assert model.decode(sources, prompts, steps=6, until=2, beam=3) == wanted


@pytest.mark.parametrize("kind", NOT_CAUSAL)
def test_a_model_that_sees_the_future_is_refused(kind):
    layers = Model.random(len(kind), STEPPED | RECOMPUTED).layers
    with pytest.raises(E.EngineError, match="a position see a later one"):
        Model([*layers[:1], NOT_CAUSAL[kind], *layers[1:]]).decode(SOURCES, PROMPTS, steps=3)


@pytest.mark.parametrize("mixed", [lambda x: E.mean(x, 0), lambda x: E.cumsum(x, 0)], ids=["mean", "earlier"])
def test_a_model_that_mixes_its_sequences_is_refused(mixed):
    with pytest.raises(E.EngineError, match="one sequence see the tokens of another"):
        Model([lambda x, name, _: x * mixed(x)]).decode(SOURCES, PROMPTS, steps=3)


def test_keys_that_are_shifted_and_then_seen_ahead_are_not_cut_off_at_the_query(plans):
    """The model is causal, but a cache would lack the key after the query's position."""

    def layer(x, name, _):
        keys = E.pad(x, [[0, 0], [1, 0], [0, 0]])[:, :-1]
        return E.tril(x @ keys.T, 1) @ keys

    model, tokens = Model([layer]), E.array(np.zeros((1, 7), "int32"))
    scores = model.scores(E.array(SOURCES[:1]), tokens)
    assert E.decode(scores, tokens, 1, steps=6).tolist() == [model.greedy(SOURCES[0], [1], 6)]
    assert plans[0].recomputed is not None
    with pytest.raises(E.EngineError, match="cannot outgrow the 7 positions"):
        E.decode(scores, tokens, 1, steps=8)


@pytest.mark.parametrize("kind", ["attention", "rotary", "lstm", "conv", "mean", "by_hand", "memory"])
@pytest.mark.parametrize("count", [8, 1])
def test_plain_arrays_whose_sizes_all_look_alike(kind, count):
    """Eight examples of eight positions have eight features, and decoding goes past those positions."""
    model, sources = Model([STEPPED[kind]] * 2), np.arange(count * 8).reshape(count, 8) ** 2 % CLASSES
    tokens = E.array(np.zeros((count, 8), "int32"))
    found = E.decode(model.scores(E.array(sources), tokens), tokens, 1, steps=11).tolist()
    assert found[-1] == model.greedy(sources[-1].tolist(), [1], 11)


def test_steps_differ_by_example_and_a_decoder_that_never_ends_stops_there():
    model, tokens = Model([STEPPED["gru"]]), E.ragged([[0, 0]] * 3)
    source = E.ragged(SOURCES)
    scores = model.scores(source, tokens)
    whole = [model.greedy(one, [1], 9) for one in SOURCES]
    assert E.decode(scores, tokens, 1, [3, 0, 9]).tolist() == [whole[0][:3], [], whole[2]]
    assert E.decode(scores, tokens, 1, source.shape[1] + 2).tolist() == [whole[0][:5], whole[1][:3], whole[2][:6]]
    assert list(map(len, E.decode(scores, tokens, 1, [3, 1, 7], beam=2).tolist())) == [3, 1, 7]


@pytest.mark.parametrize(("steps", "counts"), [(lambda n: 7 - n, [6, 2, 5]), (lambda n: 6 // n, [6, 1, 3])])
def test_a_longer_prompt_may_leave_fewer_steps(steps, counts):
    model = Model([STEPPED["gru"]])

    @E.compile(device="reference")
    def decode(source, prompts):
        return E.decode(model.scores(source, prompts), prompts, prompts, steps(prompts.shape[1]))

    assert decode(E.ragged(SOURCES), E.ragged(PROMPTS)).tolist() == list(map(model.greedy, SOURCES, PROMPTS, counts))


def test_caches_grow_past_their_first_size_on_the_processor():
    model = Model([STEPPED["rotary"], STEPPED["conv"]])
    decode = model.decoder("cpu", steps=40)
    assert decode(SOURCES, PROMPTS)[1] == model.greedy(SOURCES[1], PROMPTS[1], 40)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, [8, 1, 4, 2, 1]),
        ({"temperature": 0.5}, [64, 1, 16, 4, 1]),
        ({"temperature": 1.0, "top_k": 4}, [8, 1, 4, 2, 0]),
        ({"temperature": 1.0, "top_p": 0.7}, [8, 0, 4, 0, 0]),
        ({"temperature": 1.0, "top_k": 3, "top_p": 0.55}, [1, 0, 0, 0, 0]),
    ],
)
def test_samples_follow_the_scores(options, weights):
    tokens = E.array(np.zeros((100, 2), "int32"))
    with E.using(E.Collection(seed=3)):
        scores = E.one_hot(tokens, 5) * 0 + np.log([8, 1, 4, 2, 1])
        found = E.decode(scores, tokens, 0, 60, **options).numpy()
    shares = np.bincount(found.ravel(), minlength=5) / found.size
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.02)
    assert ((shares == 0) == np.equal(weights, 0)).all()


@pytest.mark.parametrize("beam", [1, 3])
def test_scores_that_are_not_finite_are_an_error(beam):
    tokens = E.array([[0, 0]])
    with pytest.raises(E.EngineError, match="not finite"):
        E.decode(E.array([[0.0, 9.0], [np.nan, 1.0]])[tokens], tokens, 0, 3, beam=beam)


def test_the_best_tokens_of_a_large_vocabulary_are_found_by_blocks():
    table, tokens = np.random.default_rng(0).normal(size=(300, 300)) * 3, E.array([[0, 0]] * 4)
    table -= np.log(np.exp(table).sum(1, keepdims=True))
    found = E.decode(E.array(table)[tokens], tokens, E.array([0, 7, 150, 299]), 2, beam=3).tolist()
    for start, ids in zip([0, 7, 150, 299], found, strict=True):
        firsts = np.argsort(-table[start])[:3]
        first = max(firsts, key=lambda one: table[start, one] + table[one].max())
        assert ids == [first, table[first].argmax()]


@pytest.mark.parametrize("depth", [5, 32, 64, 119])
def test_the_kernel_for_listed_rows_equals_plain_attention(depth):
    """The lengths end inside a vector, at its end and past it, and NaN fills the rows that nobody lists."""
    random, lengths = np.random.default_rng(depth), [0, 1, 7, 16, 17, 40]
    queries, table = (random.normal(size=shape).astype("float32") for shape in [(6, 2, 3, depth), (2, 60, 3, depth)])
    rows = [random.integers(1, 60, length).tolist() for length in lengths]
    table[:, 0] = np.nan
    found = E.compile(attend_to_rows, device="cpu", threads=2)(*map(E.array, [queries, *table]), E.ragged(rows))
    for query, own, output in zip(queries, rows, found.numpy(), strict=True):
        weights = np.exp(np.einsum("qhd,khd->qhk", query, table[0, own]) / depth**0.5)
        wanted = np.einsum("qhk,khd->qhd", weights / weights.sum(-1, keepdims=True), table[1, own])
        np.testing.assert_allclose(output, wanted, atol=1e-5)


def test_a_value_that_has_lost_its_history_is_not_taken_for_data():
    tokens, table = E.array([[0, 0, 0]]), E.array(np.eye(3, k=1))
    part = 2 * table[tokens]
    part.numpy()
    with pytest.raises(E.EngineError, match=r"under engine\.compile"):
        E.decode(part + table.T[tokens], tokens, 0, 2)
