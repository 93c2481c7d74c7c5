# A small log-likelihood task for lm_eval that needs no download. Run it from the repository's root.
task: capital_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/lm_eval/capitals.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: "{{[capital, 'Buenos Aires', 'Ouagadougou']}}"
doc_to_target: 0
metric_list:
  - metric: acc
