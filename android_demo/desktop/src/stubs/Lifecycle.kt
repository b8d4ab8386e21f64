package androidx.lifecycle

import android.app.Application
import kotlinx.coroutines.CoroutineScope

interface LifecycleOwner

class Lifecycle {
    enum class State {
        RESUMED
    }
}

abstract class ViewModel {
    protected open fun onCleared() {}
}

open class AndroidViewModel(application: Application) : ViewModel()

interface SavedStateHandle {
    operator fun <T> get(key: String): T?

    operator fun <T> set(key: String, value: T?)

    fun <T> remove(key: String): T?
}

val LifecycleOwner.lifecycleScope: CoroutineScope
    external get

val ViewModel.viewModelScope: CoroutineScope
    external get

external suspend fun LifecycleOwner.repeatOnLifecycle(state: Lifecycle.State, block: suspend CoroutineScope.() -> Unit)
