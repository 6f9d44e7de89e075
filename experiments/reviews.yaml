# Will a customer keep what they bought? The reviews in reviews.csv are made up.
data: {train: reviews.csv, valid: 0.2}
inputs:
  review: {type: tokens, lower: true}
  numbers: {type: features, field: [price, delivery_days]}
  verdict: label
lookups:
  words: {rows: review.vocab_size, shape: [32]}
graph:
  gist: gru(words[review], size=32, output="last")
  logits: linear(concat([gist, numbers], axis=-1), size=verdict.vocab_size)
loss: cross_entropy(logits, verdict)
metrics:
  accuracy: accuracy(logits, verdict)
outputs: {verdict: logits}
train: {epochs: 10, lr: 0.01, weight_decay: 0.01, clip: 5}
