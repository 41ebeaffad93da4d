dataset_name: pacs
test_domain: sketch
