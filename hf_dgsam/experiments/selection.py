SELECTION_RULES = ("validation", "leave_one_out", "oracle")
