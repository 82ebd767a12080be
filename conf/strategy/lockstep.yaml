defaults:
  - ddp
