defaults:
  - dp_output
