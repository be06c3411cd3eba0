# The maximum correntropy criterion, on labels of which 15% are far too high.
seed_everything: 0
model:
  class_path: torchitl.lightning.MEERegressor
  init_args:
    model:
      class_path: torchitl.lightning.toy.MLP
      init_args:
        sizes: [4, 64, 64, 1]
    loss:
      class_path: torchitl.CorrentropyLoss
      init_args:
        sigma: 1.0
    lr: 3e-3
data:
  class_path: torchitl.lightning.toy.NoisyRegression
  init_args:
    noise: outliers
trainer:
  max_epochs: 60
  log_every_n_steps: 8
  default_root_dir: outputs/correntropy
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        monitor: val_mae
    - class_path: torchitl.lightning.ForceMonitor
