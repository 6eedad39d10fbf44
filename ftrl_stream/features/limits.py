"""How large an event may be. Past any of these it is `too_large`."""

MAX_MESSAGE_BYTES = 4 * 2**20
MAX_DEPTH = 64
MAX_NAME_BYTES = 1024  # of a dotted name
MAX_ID_BYTES = 4096
MAX_EXPONENT = 400
MAX_VALUES = 2**16  # in a message, features or not
MAX_TEXT_BYTES = 16 * 2**20  # a message and all its `name=value` texts
MAX_TOKENS = 2**16  # of an event, crosses included
MAX_CROSS_PAIRS = 2**20  # looked at for one cross
MAX_ITEMS = 1000  # in an exploded list
MAX_MESSAGE_TOKENS = 2**20  # of all the items of an exploded list
