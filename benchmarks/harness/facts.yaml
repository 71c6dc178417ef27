# A small task for comparing back ends. Its items are model-written and model-labelled.
task: facts
dataset_path: json
dataset_kwargs:
  data_files:
    test: benchmarks/harness/facts.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: label
metric_list:
  - metric: acc
