hook: null
