# English to German with a small Transformer, in the shape of Wu et al. (2021).
# The decoder is written once: `decode` derives its beam search from the graph that is trained.
# Data: Multi30k, by Elliott, Frank, Sima'an and Specia (2016); for non-commercial research and education.
vars:
  corpus: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/tok
  d: 128
  depth: 4
  drop: 0.25

data:
  format: lines
  train:
    en:
      url: ${corpus}/train.lc.norm.tok.en
      sha256: 08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119
    de:
      url: ${corpus}/train.lc.norm.tok.de
      sha256: cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505
  valid:
    en:
      url: ${corpus}/val.lc.norm.tok.en
      sha256: 46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec
    de:
      url: ${corpus}/val.lc.norm.tok.de
      sha256: 97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00
  test:
    en:
      url: ${corpus}/test_2016_flickr.lc.norm.tok.en
      sha256: 5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2
    de:
      url: ${corpus}/test_2016_flickr.lc.norm.tok.de
      sha256: c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4

inputs:
  de: {type: tokens, subwords: 6000, bos: true, eos: true}
  en: {type: tokens, vocab: de, eos: true}

lookups:                   # one table embeds both languages, and scores the next piece
  table: {rows: de.vocab_size, shape: [d], init: normal(std=d ** -0.5), sparse: false}

blocks:
  embed:
    args: [ids]
    graph:
      x: table[ids] * sqrt(d)
    returns: dropout(x + sinusoids(x), p=drop)
  feed_forward:
    args: [x]
    returns: x + dropout(linear(relu(linear(layer_norm(x), size=2 * d)), size=d), p=drop)
  encoder_layer:
    args: [x]
    returns: feed_forward(x + dropout(attention(layer_norm(x), heads=4), p=drop))
  decoder_layer:
    args: [y, memory]
    graph:
      own: y + dropout(attention(layer_norm(y), heads=4, causal=true), p=drop)
      both: own + dropout(attention(layer_norm(own), memory=memory, heads=4), p=drop)
    returns: feed_forward(both)

graph:
  memory: layer_norm(repeat(encoder_layer, embed(en), times=depth))
  previous: de[:, :-1]
  scores: layer_norm(repeat(decoder_layer, embed(previous), memory, times=depth)) @ table.T
  best: decode(scores, previous, start="<bos>", until="<eos>", steps=80, beam=5)

loss: cross_entropy(scores, de[:, 1:], label_smoothing=0.1)

metrics:
  bleu: bleu(best, de, tokenize="none")      # the files are tokenised already
  chrf: chrf(best, de)

outputs:
  de: best

train:
  epochs: 60
  batch: {tokens: 4000}
  optimizer: adam(beta2=0.98)
  lr: 5e-3
  schedule: cosine(warmup=1000)              # ending near 0 does the work of averaging checkpoints
  weight_decay: 0.05
  clip: 1
  evaluate_every: 1000
  select: bleu
