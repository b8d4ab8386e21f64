// The files in this directory declare the signatures that the app uses from libraries that only Google's Maven
// repository has. They let the compiler check the rest of each source file, and are never run.
package androidx.activity

import android.app.Activity
import androidx.activity.result.ActivityResultLauncher
import androidx.activity.result.contract.ActivityResultContract
import androidx.lifecycle.LifecycleOwner
import androidx.lifecycle.ViewModel

open class ComponentActivity : Activity(), LifecycleOwner {
    external fun <I, O> registerForActivityResult(
        contract: ActivityResultContract<I, O>,
        callback: (O) -> Unit,
    ): ActivityResultLauncher<I>
}

external fun <T : ViewModel> ComponentActivity.viewModels(): Lazy<T>
