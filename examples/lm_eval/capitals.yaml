# A small generation task for lm_eval that needs no download. Run it from the repository's root.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/lm_eval/capitals.jsonl
test_split: test
output_type: generate_until
doc_to_text: "Q: What is the capital of Germany?\nA: Berlin\nQ: What is the capital of {{country}}?\nA:"
doc_to_target: "{{capital}}"
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 8
metric_list:
  - metric: exact_match
    regexes_to_ignore: ["^ "]
