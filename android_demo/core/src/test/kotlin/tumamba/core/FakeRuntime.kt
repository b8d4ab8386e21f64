package tumamba.core

import java.util.concurrent.CopyOnWriteArrayList

/** A runtime whose models call [compute]. It fails to load on the backends in [rejecting]. */
class FakeRuntime(
    vararg backends: Backend,
    private val rejecting: Set<Backend> = emptySet(),
    private val compute: FakeModel.(inputs: List<FloatArray>) -> List<FloatArray>,
) : ModelRuntime {
    override val version = "0"
    override val backends = backends.toList()
    val models = CopyOnWriteArrayList<FakeModel>()

    override fun loadModel(bundle: ModelBundle, artifact: Artifact, backend: Backend): Model {
        if (backend in rejecting) throw UnsatisfiedLinkError("rejected")
        return FakeModel(artifact, backend).also(models::add)
    }

    inner class FakeModel(val artifact: Artifact, val backend: Backend) : Model {
        val threads = mutableSetOf(Thread.currentThread())

        @Volatile var isClosed = false

        override fun run(inputs: List<FloatArray>): List<FloatArray> {
            check(!isClosed)
            threads += Thread.currentThread()
            return compute(this, inputs)
        }

        override fun close() {
            threads += Thread.currentThread()
            isClosed = true
        }
    }
}
