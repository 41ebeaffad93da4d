# Needs --data_dir.
dataset_name: vlcs
test_domain: VOC2007
