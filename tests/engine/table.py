"""The operator table. A row is an expression over the inputs in `inputs.py`, and enrols itself in every suite.

The same text is evaluated with the engine's functions and with those of `oracle.py`; for a batch, the oracle gets
one example at a time, without padding. To add an operator, add rows here and its meaning to the oracle, or
add both to a file in `families/`.
"""

from tests.engine.families import FAMILIES
from tests.engine.rows import Row, across, at_jump, at_tie, each, nested

ELEMENTWISE = [
    *each("add subtract multiply divide maximum minimum", "$(x, row)", "$(column, i)", "$(seq, state[:, None])"),
    *each("equal not_equal less less_equal greater greater_equal", "$(i, j)", "$(line, 0.5)"),
    *map(at_jump, each("== != < <= > >=", "tied $ tied2")),
    *each("+ - * // % /", "i $ j", "2 $ positive"),
    *["x + scalar * single", "column * row", "big * 3 - i", "tiny + j", "a + x", "a * i", "-x", "tiny * 0.5"],
    *["floor_divide(x, positive)", "remainder(x, -positive)", "remainder(big, j)", "floor_divide(words, 2)"],
    *["power(positive, x)", "power(i, 3)", "power(i, abs(j))", "2 ** x", "rates ** line", "x ** 5", "holes ** 0"],
    *each("1 2 3 4 0.5 -0.5 -1 -2 1.7", "positive ** $"),
    *each("negative abs sign square floor ceil round", "$(x)", "$(i)"),
    *map(at_jump, each("abs sign floor ceil round relu", "$(halves)")),
    *map(at_tie, each("maximum minimum", "$(tied, tied2)")),
    *["clip(x, -1, 0.5)", "clip(x, min=row)", "clip(seq, max=seq2)", "clip(i, -2, 3)"],
    *["logical_and(a, b)", "logical_or(a, b)", "logical_not(a)", "(x > 0) & ~b | (y < -1)", "marks & (line > 0)"],
    *["where(a, x, row)", "where(b, 1, i)", "where(i, column, 0.5)", "where(marks[..., None], seq, row)"],
    *each("int8 int32 int64 bool", "astype(x * 3, '$')"),
    *["astype(i, 'float')", "astype(marks, 'float') * line", "astype(tiny, 'int64') * 1000"],
    Row("x * stop_gradient(y)", constant=("y",), order=1),
    *each("exp expm1 sigmoid tanh erf sin cos arctan sinh cosh arcsinh", "$(x)"),
    *each("sqrt log log1p", "$(positive)", "$(rates)"),
    *each("tan arcsin arccos arctanh", "$(unit)"),
    *["arccosh(positive + 1)", "exp(j)", "tanh(long)", "exp(seq)", "sigmoid(huge)", "tanh(huge)", "erf(huge)"],
    *each("tanh expm1 log1p erf", "$(x * 1e-9) * 1e9"),
    *each("relu leaky_relu elu selu gelu silu softplus softsign", "$(seq)", "$(huge)"),
    *["leaky_relu(x, 0.2)", "elu(x, 0.5)", "gelu(x, 'tanh')", "softplus(x, 3.0)", "relu(i)"],
    *(Row(f"dropout({name}, 0.4)", drops=True) for name in ["long", "seq", "window"]),
    Row("dropout(long, stop_gradient(abs(scalar)) / 5)", drops=True, constant=("scalar",), order=1),
    Row("dropout(x, 1.0)", "0 * x"),
    *(Row(text, order=1) for text in ["cubed(x)", "tanh(blend(seq, row)) * 2", "sum(cubed(line), 1)"]),
]

CREATION = [
    *["full([2, 3], 1.5)", "full([3, 4], row)", "full(3, 7)", "full([2], 1, 'bool')", "zeros([2, 3])", "ones(4)"],
    *["ones([2, 1], 'int32')", "zeros_like(i)", "ones_like(seq)", "zeros_like(marks)", "ones(line.shape) * line"],
    *["arange(5)", "arange(2, 11, 3)", "arange(5, 0, -2)", "arange(0, 1, 0.25)", "line * arange(line.shape[1])"],
    *["eye(3)", "eye(2, 4, 1)", "pairs * eye(pairs.shape[1])"],
    *["one_hot(gappy, 4)", "one_hot(tags, 4)", "one_hot(ids, 3, 'int32')"],
    *["positions(words)", "positions(window)", "positions(cube, 2)", "table[positions(seq)] + seq"],
    Row("seq.mask", "ones(seq.shape[:2], bool)"),
    Row("value * seq.shape[1]"),
    Row("sum(full([line.shape[0], 9 - line.shape[1]], 1.5), -1) * value"),
    Row("concat([line, full([line.shape[0], 9 - line.shape[1]], scalar)], -1)"),
    Row("concat([ones([line.shape[0], 9 - line.shape[1]]), line], -1)"),
]

REDUCTIONS = [
    *each(
        "sum mean max min prod var std logsumexp",
        "$(x)",
        "$(cube, (0, 2), keepdims=True)",
        "$(column, 1)",
        "$(seq, 1)",
        "$(window, (1, 2))",
    ),
    *each("sum mean max min prod", "$(i, 0)"),
    *each("sum mean max logsumexp", "$(long, -1)", "$(long, 0)", "$(seq, -1)", "$(pairs, 1)", "$(pairs, (1, 2))"),
    *["sum(a)", "sum(marks, 1)", "max(a, 1)", "min(marks, 1)", "max(words, 1)", "sum(tiny)", "max(big)", "sum(scalar)"],
    *[at_tie("max(tied, 1)"), at_tie("min(tied, 1)"), Row("prod(holes, 1)", order=1), "logsumexp(huge, 1)"],
    *["var(x, 1, ddof=1)", "std(cube, 0, ddof=1)", "seq - mean(seq, 1, keepdims=True)"],
    *["norm(x)", "norm(x, 1, 0)", "norm(cube, 3, (1, 2), keepdims=True)", "norm(x, inf, 1)", "norm(seq, axis=1)"],
    *each("argmax argmin", "$(x)", "$(tied, 1)", "$(i, 0, keepdims=True)", "$(line, 1)", "$(seq, -1)", "$(long, 1)"),
    *["topk(x, 2)", "topk(cube, 3, 1, largest=False)", "topk(i, 4)", at_jump("topk(tied, 3)"), "topk(seq, 2)"],
    *["topk(line, 2)", "topk(seq, 3, axis=1, largest=False)"],
    *["cumsum(x)", "cumsum(cube, 1)", "cumsum(i, 0)", "cumsum(seq, 1)", "cumsum(seq, 2)", "cumsum(marks, 1)"],
    *each("softmax log_softmax", "$(x, 0)", "$(long)", "$(huge)", "$(column)", "$(seq, 1)", "$(seq)", "$(pairs)"),
    Row("softmax(where(b, x, -inf))"),
    Row("softmax(x - inf)", "0 * x"),
    *["normalize(x)", "normalize(seq, 1, 1)", "cosine_similarity(x, row)", "cosine_similarity(seq, seq2)"],
    *(across(f"{name}(seq)", f"{name}(concat(seq))") for name in ["sum", "mean", "max", "var", "logsumexp", "norm"]),
    across("mean(seq, (0, 1))", "mean(concat(seq), 0)"),
    across("mean(window)", "mean(concat(window))"),
    across("mean(pairs)", "mean(concat([one.ravel() for one in pairs]))"),
    across("mean(line, 0)", "[sum([s[t] for s in line if t < len(s)]) / n for t, n in enumerate([3, 2, 2, 1, 1, 1])]"),
    across("state - mean(state, 0)", "state - mean(stack(state), 0)"),
    across("cumsum(state, 0)", "cumsum(state, 0)"),
    across("mean(chars)", "mean(concat([word for words in chars for word in words]))"),
    *(
        nested(f"{call}(chars, 2)", f"[[{call}(word, 0) for word in words] for words in chars]")
        for call in ["sum", "mean", "max", "softmax", "cumsum", "flip"]
    ),
    nested("mean(chars, (1, 2))", "[mean(concat([zeros((0, 4)), *words]), 0) for words in chars]"),
    nested(
        "sum(max(table[letters], 2), 1)", "[sum([0 * table[0], *(max(table[w], 0) for w in s)], 0) for s in letters]"
    ),
]

SHAPES = [
    *["reshape(cube, [4, -1])", "reshape(x, 12)", "reshape(scalar, [1, 1])", "reshape(transpose(x), [2, 6])"],
    *["reshape(seq, [*seq.shape[:2], 2, 2])", "reshape(state, [-1, 2, 2])", "flatten(cube)", "flatten(state[:, None])"],
    *["transpose(cube)", "transpose(cube, [1, 2, 0])", "transpose(seq, [0, 2, 1])", "swapaxes(cube, 0, -1)"],
    *[Row("pairs.T", "pairs.mT"), "swapaxes(swapaxes(seq, 0, 1) * 2, 0, 1)", "sum(swapaxes(seq, 0, 1), 0)"],
    *["expand_dims(x, 1)", "expand_dims(seq, (1, -1))", "squeeze(column)", "squeeze(seq[..., :1], -1)"],
    *["broadcast_to(column, [2, 3, 4])", "broadcast_to(scalar, [2])", "broadcast_to(state[:, None], seq.shape)"],
    *["concat([x, y, x])", "concat([x, column, i], -1)", "concat([seq, seq2], 2)", "concat([seq, memory], 1)"],
    *["concat([state[:, None], seq], 1)", "concat([seq, state[:, None]], 1)", "concat([seq, window, seq2], 1)"],
    *[
        "concat([words, text], 1)",
        "mean(concat([memory, seq], 1), 1)",
        "concat([seq[:, 2:], memory], 1)",
        "concat([seq[:, 1:], memory[:, :-1], window], 1)",
    ],
    Row("concat([state[:, None], seq[:, :-1]], 1) * seq", "concat([state[:, None], seq], 1)[:, :-1] * seq"),
    *["stack([x, y])", "stack([x, y, x], -1)", "stack([seq, seq2], 1)", "stack([scalar, 2.0])"],
    *["split(x, 2, 1)", "split(cube, [1, 3], -1)", "split(seq, 4, 2)[2]", "split(seq, [2], 1)"],
    *["flip(x)", "flip(cube, 1)", "flip(seq, 1)", "flip(pairs, (1, 2))", "flip(window, 1)", "flip(words, 1)"],
    *["pad(x, 1)", "pad(x, [[0, 2], [1, 0]], constant_values=5)", "pad(x, [1, 2], 'edge')", "pad(x, 5, 'reflect')"],
    *["pad(seq, [[0, 0], [2, 1], [0, 1]], constant_values=-1)", "pad(words, [[0, 0], [0, 2]])"],
    *(
        Row(
            f"pad(line, [[0, 0], [2, 3]], '{mode}')",
            f"pad(line, [[0, 0], [2, 3]], '{mode}' if line.size else 'constant')",
        )
        for mode in ["edge", "reflect"]
    ),
    *["tile(x, 2)", "tile(column, [2, 1, 3])", "tile(seq, [1, 2, 2])", "tile(state, [1, 3])"],
    *["tril(x)", "tril(cube, -1)", "triu(i, 1)", "triu(pairs)"],
    across("concat([seq, seq2])", "seq + seq2"),
    across("concat([seq, memory[:, :0]], 1)", "seq"),
    across("flip(seq, 0)", "seq[::-1]"),
    across("sum(concat([state, x]), 0)", "sum(state, 0) + sum(x, 0)"),
    nested("concat([chars, seq[:, :, None]], 2)", "[[*map(vstack, zip(s, t))] for s, t in zip(chars, seq)]"),
]

INDEXING = [
    *["x[1]", "x[-1, 2]", "x[:, 1:3]", "x[::-1, ::2]", "cube[..., None, -1]", "cube[None, 1, :, 3:0:-2]", "x[:, 2:9]"],
    *["x[:, :2] * x[:, 2:]", "x[:, :3] + x[:, 1:]", "table[ids]", "x[:, [3, 0, 0]]", "table[picks]", "cube[:, ids]"],
    *["sum(x[:, 3:1], 1)", "table[words]", "table[text]", "table[label]", "seq[..., 1]", "seq[:, :, ::-1]"],
    *each("1: :-1 2: :-2 :2 -2: 1:-1 ::2 ::-1 -2::-2 9: :9 -3:2 2:-4:-1", "seq[:, $]"),
    *each("1: -2: ::-3", "window[:, $]"),
    *["seq[:, 1:] - seq[:, :-1]", "seq[:, 2:] * seq2[:, :-2]", "pairs[:, 1:, :-1]", "mean(seq[:, 1:], 1)"],
    *["seq[:, : memory.shape[1]]", "seq[:, memory.shape[1] :]", "seq[:, seq.shape[1] // 2 :]"],
    *(Row(f"seq[:, {at}]", f"sum(seq[:, {at} : {at + 1} or None], 1)") for at in [0, 2, 7, -1, -4]),
    Row("window[:, -1]", "sum(window[:, -1:], 1)"),
    *["take(x, ids)", "take(table, ids, 0)", "take(cube, picks, -1)", "take(seq, labels, 2)", "take(i, ids, 1)"],
    Row("take(seq, [4, -2], 1)", "stack([sum(seq[:, 4:5], 1), sum(seq[:, -2:-1], 1)], 1)"),
    *["take_along_axis(x, picks, 1)", "take_along_axis(cube, ids[..., None], 1)", "take_along_axis(x, picks[:1], 1)"],
    *["take_along_axis(seq, words[..., None] % 4, 2)", "take_along_axis(state, label[:, None], 1)"],
    Row("take_along_axis(seq, argmax(pairs, 2)[..., None], 1)"),
    Row("take_along_axis(line, spots, 1)", "[[line[0, n] if -line.size <= n < line.size else 0.0 for n in spots[0]]]"),
    across("seq[2]", "seq[2]"),
    across("mean(seq[-1], 0)", "mean(seq[-1], 0)"),
    across("seq[1:]", "seq[1:]"),
    across("mean(seq[[2, 0, 1, 2]], 1)", "[mean(seq[n], 0) for n in [2, 0, 1, 2]]"),
    across("seq[label][:, ::-1]", "[seq[n][::-1] for n in label]"),
    across(
        "mean(seq[[2, 0, 1, 2]], (0, 1), keepdims=True)", "mean(concat([seq[n] for n in [2, 0, 1, 2]]), 0)[None, None]"
    ),
    across("sum(mean(seq[:1], 1, keepdims=True) * state, 0)", "mean(seq[0], 0) * stack(state)"),
    across("mean(seq[abs(spots) % 4], 2)", "[[mean(seq[abs(n) % 4], 0) for n in pair] for pair in spots]"),
    across("state[::2]", "state[::2]"),
    nested("chars[:, :, -1]", "[[sum(word[-1:], 0) for word in words] for words in chars]"),
    nested("chars[:, :, 1:]", "[[word[1:] for word in words] for words in chars]"),
    nested("chars[:, 1:]", "[words[1:] for words in chars]"),
    nested("mean(chars[:, ::-1], 2)", "[[mean(word, 0) for word in words[::-1]] for words in chars]"),
    nested("table[letters]", "[[table[word] for word in words] for words in letters]"),
]

MATMULS = [
    *[
        "matmul(x, tall)",
        "x @ row",
        "row @ tall",
        "row @ row",
        "cube @ tall",
        "cube @ cube2",
        "x @ cube2",
        "long @ long2",
    ],
    *[
        "column @ single",
        "cube[:1] @ cube2",
        "cube[:, None] @ cube2",
        "i @ transpose(i)",
        "i @ tall",
        "x @ transpose(y)",
    ],
    *["seq @ tall", "state @ tall", "window @ w", "pairs @ seq", "seq @ row", "line[:, None] @ seq"],
    *["seq @ swapaxes(memory, 1, 2)", "swapaxes(seq, 1, 2) @ seq2", "softmax(seq @ swapaxes(memory, 1, 2)) @ narrow"],
    *[
        "tensordot(cube, x)",
        "tensordot(x, tall, 1)",
        "tensordot(cube, cube2, [[0, 1], [0, 2]])",
        "tensordot(x, row, 0)",
    ],
    *["outer(row, x)", "einsum('ij,jk', x, tall)", "einsum('ii', w)", "einsum('ii->i', w)", "einsum('ijk->ki', cube)"],
    *[
        "einsum('...j,...jk->...k', x[:2], cube2)",
        "einsum('ij,jk,kl,ij->l', x, w, tall, y)",
        "einsum('ij,ij->i', x, y)",
    ],
    *["einsum('btd,de,bse->bts', seq, w, memory)", "einsum('bt,btd->bd', line, seq)", "einsum('btt->bt', pairs)"],
    *["einsum('ij,ij->j', column, x)", "einsum('btd,bse->bde', seq, narrow)"],
    across("einsum('btd,bte->de', seq, seq2)", "concat(seq).T @ concat(seq2)"),
    across("state @ transpose(state)", "stack(state) @ stack(state).T"),
    nested("chars @ tall", "[[word @ tall for word in words] for words in chars]"),
]

LOSSES = [
    *["cross_entropy(x, labels)", "cross_entropy(x, gappy)", "cross_entropy(x, labels * 0 - 1)"],
    *["cross_entropy(x, gappy, 0.1, reduction='sum')", "cross_entropy(x, labels, weight=column[:, 0])"],
    *[
        "cross_entropy(x, softmax(y), 0.2)",
        "cross_entropy(huge, labels[:2])",
        "cross_entropy(long, ids[0, [0, 1, 2, 2, 1]])",
    ],
    "cross_entropy(seq, tags, reduction='none')",
    across("cross_entropy(seq, tags, 0.1)", "cross_entropy(concat(seq), concat(tags), 0.1)"),
    across(
        "cross_entropy(window[:, :-1], text[:, 1:])",
        "cross_entropy(concat([s[:-1] for s in window]), concat([s[1:] for s in text]))",
    ),
    nested("cross_entropy(pairs, positions(line), reduction='none')", "[-diag(log_softmax(one)) for one in pairs]"),
    *each("mse mae", "$(x, y)", "$(x, where(a, y, nan), weight=row)", "$(seq, seq2, reduction='none')"),
    Row("mse(column, x[:, 0], reduction='sum')", "mse(column[:, 0], x[:, 0], reduction='sum')"),
    across("mse(line, rates)", "mse(concat(line), concat(rates))"),
    *each("binary_cross_entropy_with_logits", "$(x, chances)", "$(huge, b)", "$(line, marks, reduction='none')"),
    *["binary_cross_entropy_with_logits(column[:, 0], minimum(gappy, 1))"],
    *["accuracy(x, labels)", "accuracy(abs(gappy), gappy)", "perplexity(x, gappy)", "rmse(x, y)"],
    Row("accuracy(column, labels % 2)", "mean((column[:, 0] > 0) == labels % 2)"),
    across("accuracy(seq, tags)", "accuracy(concat(seq), concat(tags))"),
]

LAYERS = [
    *["linear(x, 5)", "linear(row, 1, bias=False)", "linear(seq, 3)", "linear(i, 2)"],
    *["layer_norm(long)", "layer_norm(seq, 0.1, bias=False)", "layer_norm(x, affine=False)"],
    *["attention(cube)", "attention(seq, heads=2, causal=True)", "attention(window, heads=4, causal=True, bias=False)"],
    *["attention(seq, memory, heads=2)", "attention(seq, narrow)", "attention(state, memory)"],
    *["lstm(cube, 3)", "lstm(seq, 2, layers=2, bidirectional=True)", "lstm(window, 4, initial=[state, row])"],
    *["gru(x, 2)", "gru(seq, 4, bidirectional=True, output='last', initial=state)"],
    *["rnn(seq, 3, layers=2, output='last')", "rnn(window, 3, nonlinearity='relu')"],
    nested("linear(chars, 2)", "[[linear(word, 2) for word in words] for words in chars]"),
    nested(
        "lstm(chars, 2, bidirectional=True, output='last')",
        "[[lstm(word, 2, bidirectional=True, output='last') for word in words] for words in chars]",
    ),
]


def loop(step, over, state="", returns="h", options=""):
    """The final states and stacked results of a scan whose slices are `u` and `v`, and whose states are `h` and `c`."""
    body = f"(lambda u, v=0: lambda h=0, c=0: ([{step}], [{returns}]))(*slices)(*states)"
    return f"[r for part in scan(lambda slices, states: {body}, [{over}], [{state}], {options}) for r in part]"


def last(step, over, state, options=""):
    """The final state of a scan that sits inside another one, with slice `s` and state `t`."""
    return f"scan(lambda s, t: ([{step}], []), [{over}], [{state}], {options})[0][0]"


SCANS = [
    loop("tanh(u + h @ w)", "cube", "row", options="axis=1"),
    loop("tanh(u + h @ w)", "x", "row", options="axis=0, reverse=True"),
    loop("tanh(u + h @ w)", "seq", "state"),
    loop("tanh(u @ w + h * row)", "seq", "row", "h * u", "reverse=True"),
    loop("tanh(u + h @ w)", "window", "state", options="reverse=True"),
    loop("c * sigmoid(u), h + v * scalar", "seq, seq2", "state, zeros(4)", "h * c, sum(h, -1)"),
    loop("c, h", "seq", "state, ones(4)", "u * h"),
    loop("", "seq", "", "u * state, state, u"),
    loop("h + 1, c * u", "line", "0, value", "h * c"),
    loop("h | (u > 1)", "line", "False", "where(h, u, 0)"),
    loop("tanh(table[u] + h @ w)", "words", "state"),
    loop("tanh(table[argmax(h, -1)] + u)", "seq", "state", "h, argmax(h, -1)"),
    loop("h * table[u] + table[1] + sum(table, 0)", "text", "row", options="reverse=True"),
    loop("tanh(u + sum(softmax(memory @ h[..., None], 1) * memory, 1))", "seq", "state"),
    loop("tanh(h + u[:, None])", "seq", "memory", "mean(h, 1), h"),
    loop("h + max(u, 1)", "pairs", "value", "softmax(u * h[:, None])", "axis=1"),
    loop(last("tanh(s[0] * u + t[0] @ w)", "memory", "h", "reverse=True"), "seq", "state"),
    loop("h + cumsum(u, 1)", "seq", "state"),
    loop("log_softmax(h + u)", "seq", "state", "layer_norm(h)"),
    Row(loop("cubed(tanh(h + u))", "seq", "state"), order=1),
    Row(loop("", "seq", "", "dropout(u * row, 0.4)"), drops=True),
    nested(
        "scan(lambda u, h: ([h[0] / 2 + sum(u[0], 1)], []), [mean(chars, 2)[:, :, None]], [state], axis=1)[0][0]",
        "[reduce(lambda h, word: h / 2 + mean(word, 0), words, h) for words, h in zip(chars, state)]",
    ),
    nested(
        "scan(lambda u, h: ([tanh(h[0] @ w + table[u[0]])], []), [letters], [seq], axis=2, reverse=True)[0][0]",
        "[[reduce(lambda h, n: tanh(h @ w + table[n]), word[::-1], h) for word, h in zip(*s)]"
        " for s in zip(letters, seq)]",
    ),
]

GROUPS = {
    name: [row if isinstance(row, Row) else Row(row) for row in rows]
    for name, rows in {
        "elementwise": ELEMENTWISE + CREATION,
        "reductions": REDUCTIONS,
        "shapes": SHAPES,
        "indexing": INDEXING,
        "products": MATMULS + LOSSES,
        "layers": LAYERS,
        "scans": SCANS,
        **{name: family.ROWS for name, family in FAMILIES.items()},
    }.items()
}
ROWS = [row for rows in GROUPS.values() for row in rows]
