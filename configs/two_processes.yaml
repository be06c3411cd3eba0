# mee.yaml on two CPU processes, each with half of every batch and the loss of the whole.
seed_everything: 0
model:
  class_path: torchitl.lightning.MEERegressor
  init_args:
    model:
      class_path: torchitl.lightning.toy.MLP
      init_args:
        sizes: [4, 64, 64, 1]
    loss:
      class_path: torchitl.MEELoss
      init_args:
        global_batch: true
    lr: 3e-3
data:
  class_path: torchitl.lightning.toy.NoisyRegression
  init_args:
    noise: two_peaks
    batch_size: 64
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  max_epochs: 60
  log_every_n_steps: 8
  default_root_dir: outputs/two_processes
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        monitor: val_mae
    - class_path: torchitl.lightning.ForceMonitor
