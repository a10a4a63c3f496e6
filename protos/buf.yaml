version: v2
lint:
  use: [STANDARD, COMMENTS]
  service_suffix: Store
  # Its names are Paddle's.
  ignore: [tensorhold/paddle]
