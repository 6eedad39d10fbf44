"""datatable's Ftrl on all cores. Arguments: int32 rows that end in the label, their width, epochs."""

import json
import sys

import datatable
import numpy as np
from datatable.models import Ftrl

width, epochs = map(int, sys.argv[2:4])
columns = np.fromfile(sys.argv[1], np.int32).reshape(-1, width).T.copy()
features, labels = datatable.Frame(list(columns[:-1])), datatable.Frame(columns[-1].astype(bool))
Ftrl(alpha=0.1, beta=1, lambda1=1, lambda2=1, nbins=2**22, nepochs=epochs).fit(features, labels)
print(json.dumps({"positives": int(columns[-1].sum())}))
