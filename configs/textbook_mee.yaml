# The errors' entropy alone. It needs its offset corrected, and gains from a kernel that shrinks.
seed_everything: 0
model:
  class_path: torchitl.lightning.MEERegressor
  init_args:
    model:
      class_path: torchitl.lightning.toy.MLP
      init_args:
        sizes: [4, 64, 64, 1]
    loss:
      class_path: torchitl.ErrorEntropyLoss
      init_args:
        sigma: 1.0
    lr: 3e-3
data:
  class_path: torchitl.lightning.toy.NoisyRegression
  init_args:
    noise: two_peaks
trainer:
  max_epochs: 60
  log_every_n_steps: 8
  default_root_dir: outputs/textbook_mee
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        monitor: val_mae
    - class_path: torchitl.lightning.BiasCorrection
    - class_path: torchitl.lightning.KernelAnnealing
      init_args:
        start: 1.0
        end: 0.2
    - class_path: torchitl.lightning.ForceMonitor
