defaults:
  - dp
