# Shuffling, dropout, batch_norm, an average, plateau, accumulate, and a metric that keeps its rows.
data: {train: table.csv, valid: 0.2, test: 0.2}
inputs:
  x: {type: features, field: [a, b]}
  side: label
graph:
  h: dropout(relu(batch_norm(linear(x, size=8))), p=0.2)
  logits: linear(h, size=side.vocab_size)
loss: cross_entropy(logits, side)
metrics:
  auc: auc(logits, side)
outputs: {side: logits}
train:
  steps: 17
  batch: 6
  accumulate: 2
  lr: 0.3
  schedule: plateau(factor=0.5, patience=0)
  average: 0.7
  evaluate_every: 3
  checkpoint_every: 4
