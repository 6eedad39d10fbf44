"""River's FTRL on labelled JSON lines, each row scored before it is learned. Argument: the file."""

import json
import math
import sys
from pathlib import Path

import orjson
from river import linear_model, optim

model = linear_model.LogisticRegression(optim.FTRLProximal(alpha=0.1, beta=1, l1=1, l2=1), intercept_lr=0)
examples = positives = loss = 0
with Path(sys.argv[1]).open("rb") as lines:
    for line in lines:
        event = orjson.loads(line)
        del event["impression_id"], event["timestamp"]
        label = bool(event.pop("click"))
        tokens = dict.fromkeys(["bias", *event.items()], 1)
        loss -= math.log(model.predict_proba_one(tokens)[label])
        model.learn_one(tokens, label)
        examples += 1
        positives += label
print(json.dumps({"positives": positives, "logloss": loss / examples}))
