# The baseline for mee.yaml: the same run with the mean squared error.
seed_everything: 0
model:
  class_path: torchitl.lightning.MEERegressor
  init_args:
    model:
      class_path: torchitl.lightning.toy.MLP
      init_args:
        sizes: [4, 64, 64, 1]
    loss:
      class_path: torch.nn.MSELoss
    lr: 3e-3
data:
  class_path: torchitl.lightning.toy.NoisyRegression
  init_args:
    noise: two_peaks
trainer:
  max_epochs: 60
  log_every_n_steps: 8
  default_root_dir: outputs/mse
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        monitor: val_mae
