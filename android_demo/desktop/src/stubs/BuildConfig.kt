package tumamba.litert

internal object BuildConfig {
    const val LITERT_VERSION = ""
}
