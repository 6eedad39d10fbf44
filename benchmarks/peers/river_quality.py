"""River's FTRL. Reads settings, slots and labels as JSON. Prints the probabilities and a count of weights."""

import json
import sys

from river import linear_model, optim

settings, rows, labels = json.load(sys.stdin)
model = linear_model.LogisticRegression(optim.FTRLProximal(l2=1, **settings), intercept_lr=0)
probabilities = []
for slots, label in zip(rows, labels, strict=True):
    tokens = dict.fromkeys([-1, *slots], 1)
    probabilities.append(model.predict_proba_one(tokens)[True])
    model.learn_one(tokens, bool(label))
print(json.dumps([probabilities, sum(weight != 0 for weight in model.weights.values())]))
