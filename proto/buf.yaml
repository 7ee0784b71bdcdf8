version: v2
lint:
  use: [STANDARD, COMMENT_FIELD, COMMENT_MESSAGE, COMMENT_RPC, COMMENT_SERVICE, COMMENT_ENUM]
# Against baseline.binpb, the last release's protos. FILE is the strictest category: users import
# the stubs and read the CLI's JSON, so names count as well as numbers.
breaking:
  use: [FILE]
