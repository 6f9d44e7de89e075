# Dropout, a lazily decayed sparse lookup, carried state, plateau and accumulate.
data: {format: text, unit: char, window: 6, order: stream, train: text.txt, valid: 0.1, test: 0.1}
inputs:
  text: tokens
  next: {type: tokens, vocab: text}
lookups:
  table: {rows: text.vocab_size, shape: [4]}
graph:
  h: gru(dropout(table[text], p=0.2), size=8, carry=true)
  logits: linear(h, size=text.vocab_size)
loss: cross_entropy(logits, next)
metrics:
  perplexity: perplexity(logits, next)
outputs: {next: logits}
train:
  steps: 17
  batch: 4
  accumulate: 2
  lr: 0.2
  schedule: plateau(factor=0.5, patience=0)
  weight_decay: 0.1
  evaluate_every: 3
  checkpoint_every: 4
