dataset_name: office_home
test_domain: Clipart
