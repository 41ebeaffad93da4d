# Needs --data_dir.
dataset_name: terra_incognita
test_domain: location_100
