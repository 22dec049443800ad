# Lets buf run from the repository's root. Its rules are in proto/buf.yaml.
version: v1
directories:
  - proto
