# Regression on your own table. Put in its path and targets, or give them on the command line:
#   torchitl fit houses.csv --target price --config configs/table.yaml
seed_everything: 0
model:
  class_path: torchitl.lightning.table.TableRegressor
  init_args:
    hidden: [128, 128]
    loss:
      class_path: torchitl.MEELoss
    lr: 5e-3
data:
  class_path: torchitl.lightning.table.TableDataModule
  init_args:
    path: table.csv
    targets: [y]
    weight: null # a column with each row's weight
    categories: [] # columns to read as labels, such as postcodes
    ignore: []
    separator: ","
    decimal: null # a point; give "," for decimal commas
    validation: 0.15
    test: 0.15
    ordered: false # true holds out the last rows
trainer:
  max_epochs: 40
  log_every_n_steps: 25
  default_root_dir: outputs/table
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        monitor: val_error
        filename: best
