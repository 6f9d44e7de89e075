# Search the learning rate and the GRU's size: 3 rates × 2 sizes × 3 seeds, which is 18 runs.
extends: reviews.yaml
sweep:
  space:
    train.lr: [0.001, 0.01, 0.1]
    graph.gist.size: [8, 32]
  seeds: 3
