package tumamba.core

/** An expected failure. Its message is one line that states the cause and the remedy. */
class TumambaException(message: String, cause: Throwable? = null) : RuntimeException(message, cause)

internal const val ADD_MODEL_HINT = "Run `python android_demo/add_model.py BUNDLE` and rebuild the app."
