# The SDT paper's settings, on top of a benchmark's data.yaml.
method: sdt
method_kwargs: {sampling: paper, intervals: [[0, 100], [1000, 200], [4000, 400]]}
averaging: swa
averaging_kwargs: {start: 1000}
load_best_model_at_end: false
