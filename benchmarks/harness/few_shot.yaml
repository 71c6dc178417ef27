task: few_shot
custom_dataset: !function few_shot.dataset
test_split: test
fewshot_split: train
fewshot_config:
  sampler: first_n
num_fewshot: 25
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: label
metric_list:
  - metric: acc
