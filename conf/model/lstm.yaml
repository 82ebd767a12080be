_target_: lightning_lockstep.experiments.models.language.LanguageModel
vocabulary: null # the data's, unless a larger one is given
width: 128
layers: 1
lr: 0.01
tables: [embedding, decoder] # what strategy=parameter_server makes remote
