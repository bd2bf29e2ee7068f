# A starting point for RxR in VLN-CE, with its inflection weight. It has not been tuned there.
base: r2r
protocol: rxr
encoders:
  goal_text:
    name: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
    max_tokens: 1024
inflection_weight: 1.9
