# Lockstep, dividing each batch among the ranks by work. The data sets need an attribute or a column `lengths`.
defaults:
  - ddp
  - _self_

balance_by: lengths
