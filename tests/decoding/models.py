"""Random causal models in Python, and the oracle: a model run on one example's whole prefix, for each token."""

import itertools
import random
from dataclasses import dataclass

import numpy as np

import engine as E

CLASSES, WIDTH, PLACES = 5, 8, 80


def _by_hand(x, name):
    keys = E.linear(x, WIDTH, name=name)
    at = E.positions(x)
    return E.softmax(E.where(at[:, :, None] >= at[:, None, :], x @ keys.T, -np.inf)) @ x


def _own_scan(x, name):
    def step(slices, states):
        h = E.tanh(E.linear(E.concat([slices[0], states[0]], -1), WIDTH, name=name))
        return [h], [h + states[0]]

    return E.scan(step, [x], [E.zeros(WIDTH)])[1][0]


def _attentive_scan(x, name, memory):
    """Its state is as long as the memory."""

    def step(slices, states):
        weights = E.softmax(E.einsum("bd,bsd->bs", slices[0], memory) - states[0])
        return [states[0] + weights], [E.einsum("bs,bsd->bd", weights, memory)]

    return E.scan(step, [x], [E.zeros_like(memory[:, :, 0])], axis=1)[1][0]


def _flipped(x):
    """A scan from the end of the reversed sequence."""
    _, (totals,) = E.scan(lambda a, s: ([a[0] + s[0] / 2],) * 2, [E.flip(x, 1)], [E.zeros(WIDTH)], reverse=True)
    return E.flip(totals, 1)


def _band(x):
    distance = E.positions(x)[:, :, None] - E.positions(x)[:, None, :]
    return distance < 3


# (x, a name for its weights, the memory) -> a value like x
STEPPED = {
    "attention": lambda x, name, _: E.attention(x, heads=2, causal=True, name=name),
    "rotary": lambda x, name, _: E.attention(x, heads=4, kv_heads=2, rotary=True, causal=True, name=name),
    "band": lambda x, name, _: E.attention(x, heads=2, causal=True, mask=_band(x), name=name),
    "memory": lambda x, name, memory: E.attention(x, memory, heads=2, name=name),
    "pooled": lambda x, name, memory: x * E.mean(memory, 1)[:, None],
    "lstm": lambda x, name, _: E.lstm(x, WIDTH, name=name),
    "gru": lambda x, name, memory: E.gru(x, WIDTH, initial=E.max(memory, 1), name=name),
    "scan": lambda x, name, _: _own_scan(x, name),
    "coverage": _attentive_scan,
    "conv": lambda x, name, _: E.seq_conv(x, WIDTH, 3, causal=True, name=name),
    "dilated": lambda x, name, _: E.seq_conv(x, WIDTH, 2, dilation=3, groups=WIDTH, causal=True, name=name),
    "shift": lambda x, name, _: E.concat([E.ones_like(x[:, :1]), x[:, :-1]], 1),
    "pad": lambda x, name, _: E.pad(x, [[0, 0], [2, 0], [0, 0]])[:, :-2],
    "mean": lambda x, name, _: E.cumsum(x, 1) / (E.positions(x)[..., None] + 1),
    "features": lambda x, name, _: E.cumsum(E.flip(x, -1), -1),
    "norm": lambda x, name, _: E.gelu(E.linear(E.layer_norm(x, name=f"{name}n"), WIDTH, name=name)),
    "sinusoids": lambda x, name, _: E.sinusoids(x) * x.mask[..., None],
    "top": lambda x, name, _: E.topk(x, 2)[0][..., 1:] * x,
    "by_hand": lambda x, name, _: _by_hand(x, name),
}
RECOMPUTED = {
    "first": lambda x, name, _: x * x[:, :1],
    "flipped": lambda x, name, _: _flipped(x),
}
NOT_CAUSAL = {
    "attention": lambda x, name, _: E.attention(x, heads=2, name=name),
    "bidirectional": lambda x, name, _: E.gru(x, WIDTH // 2, bidirectional=True, name=name),
    "conv": lambda x, name, _: E.seq_conv(x, WIDTH, 3, name=name),
    "dilated": lambda x, name, _: E.seq_conv(x, WIDTH, 3, dilation=32, name=name),
    "mean": lambda x, name, _: x - E.mean(x, 1, keepdims=True),
    "flip": lambda x, name, _: E.flip(x, 1),
    "last": lambda x, name, _: x * x[:, -1][:, None],
    "unmasked": lambda x, name, _: E.softmax(x @ x.T) @ x,
    "wrong_axis": lambda x, name, _: E.softmax(E.where(E.tril(x @ x.T * 0 + 1) > 0, x @ x.T, -np.inf), 1) @ x,
    "one_ahead": lambda x, name, _: E.tril(x @ x.T, 1) @ x,
}


@dataclass
class Model:
    layers: list
    seed: int = 0

    def __post_init__(self):
        self.weights = E.Collection(self.seed, dtype="float64")
        self.table = self.weights.lookup("table", CLASSES, [WIDTH], init=E.init.normal(std=1))
        self.places = self.weights.lookup("places", PLACES, [WIDTH], init=E.init.normal(std=1))

    @classmethod
    def random(cls, seed, kinds=STEPPED):
        chooser = random.Random(seed)
        return cls([kinds[name] for name in chooser.choices(list(kinds), k=chooser.randint(2, 4))], seed)

    def scores(self, source, tokens):
        with E.using(self.weights):
            memory = E.gru(self.table[source], WIDTH // 2, bidirectional=True, name="encoder")
            x = self.table[tokens] + self.places[E.positions(tokens)]
            for at, layer in enumerate(self.layers):
                x = x + layer(x, f"layer{at}", memory)
            return E.linear(E.tanh(x), CLASSES, name="head") * 4

    def decoder(self, device, **options):
        """A function from lists of sources and prompts to lists of new ids. It is compiled once."""

        @E.compile(device=device, threads=1)
        def run(source, prompts):
            return E.decode(self.scores(source, prompts), prompts, prompts, **options)

        return lambda sources, prompts: run(E.ragged(sources), E.ragged(prompts)).tolist()

    def decode(self, sources, prompts, device="reference", **options):
        return self.decoder(device, **options)(sources, prompts)

    def log_probabilities(self, source, prefix):
        """Of the next token. Two more positions, which a causal model cannot see, keep time from broadcasting."""
        return E.log_softmax(self.scores(E.array([source]), E.array([[*prefix, 0, 0]]))).numpy()[0, -3]

    def greedy(self, source, prompt, steps, until=None):
        new = []
        while len(new) < steps and until not in new:
            new.append(int(self.log_probabilities(source, [*prompt, *new]).argmax()))
        return new

    def beam_search(self, source, prompt, steps, until, beam):
        beams, finished = [(0, [])], []
        for length in range(1, steps + 1):
            grown = [
                (total + own, [*new, token])
                for total, new in beams
                for token, own in enumerate(self.log_probabilities(source, [*prompt, *new]))
            ]
            grown.sort(reverse=True)
            finished += [(total / length, new) for total, new in grown[:beam] if new[-1] == until or length == steps]
            beams = [one for one in grown if one[1][-1] != until][:beam]
            if len(finished) >= beam and beams[0][0] / length <= max(finished)[0]:
                break
        return max(finished)[1]

    def brute_force(self, source, prompt, steps, until, length_penalty):
        ranked = []
        sequences = [list(one) for one in itertools.product(range(CLASSES), repeat=steps)]
        tokens = E.array([[*prompt, *one] for one in sequences])
        found = E.log_softmax(self.scores(E.array([source] * len(sequences)), tokens)).numpy()
        for one, own in zip(sequences, found, strict=True):
            one = one[: one.index(until) + 1] if until in one else one
            total = sum(own[len(prompt) - 1 + at, token] for at, token in enumerate(one))
            ranked.append((total / len(one) ** length_penalty, one))
        return max(ranked)[1]
